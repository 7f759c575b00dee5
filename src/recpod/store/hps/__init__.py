"""HPS's configs and its Kafka updates."""
