"""What an item file says of each item, as a row of numbers that a new item can get too."""
