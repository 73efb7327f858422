"""Head scores over the course of training: from a loop of your own, from transformers' Trainer, or from checkpoints."""
