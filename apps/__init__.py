"""The traffic-vision apps and their command line."""
