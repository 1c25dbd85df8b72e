"""The stack config, validated."""
