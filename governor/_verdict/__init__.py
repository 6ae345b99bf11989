"""From evidence to outcome and message. Pure functions: nothing here touches the kernel."""
