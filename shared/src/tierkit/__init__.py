"""What the test packages share. Importing any module of it imports no framework."""
