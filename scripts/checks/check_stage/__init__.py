"""scripts/check-stage: a recipe's steps on the emulated GPU. See docs/emulated-gpu.md."""
