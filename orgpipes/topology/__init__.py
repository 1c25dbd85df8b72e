"""The wanted topology as frozen values. Pure: everything else derives from it."""
