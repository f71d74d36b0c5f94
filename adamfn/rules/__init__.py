"""What an optimizer's equations are written with. Knows no particular optimizer."""
