"""What the trainers' modules share, and their parts that no user names."""
