"""What every isolation method runs on: one plugin, one strategy and one trainer."""
