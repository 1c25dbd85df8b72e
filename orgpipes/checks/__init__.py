"""Pure rules that compare the wanted topology with the live one and return findings."""
