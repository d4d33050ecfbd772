"""The parts of check_trainers.py."""
