"""The machines that pods run on: their health, from the runtime, and what operators have asked of them."""
