"""What a scheduler needs around a hand-off."""
