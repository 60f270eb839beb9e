"""What any long-running server needs: logs, metrics, pacing, threads and signals."""
