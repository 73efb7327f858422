"""What every part shares: heads, argument checks, results and their files, progress."""
