"""From raw rows or a request to a ranking model's logits."""
