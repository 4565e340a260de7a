"""What is particular to Arm. These tests run on any CPU."""
