"""What all planners share: a pass's slots, scratch memory and plans by batch size."""
