"""A formula's terms as numbers: coding, bases, scales, and functions of time."""
