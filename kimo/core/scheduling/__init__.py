"""Background work: controllers, the tick that queues due rows, leases, back-off and notifications."""
