"""The protocol of chall-manager, which CTFd speaks through the plugin `ctfd-chall-manager`."""
