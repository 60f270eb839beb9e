"""What is done with sessions once they are recorded: exports, reports and searches."""
