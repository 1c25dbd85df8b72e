"""What the read-only commands print: findings, status, the topology and the doctor's diagnosis."""
