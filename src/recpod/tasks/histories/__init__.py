"""What the tasks that read a user's history share."""
