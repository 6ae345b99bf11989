from jupyter_client.manager import start_new_kernel

kernel, client = start_new_kernel(startup_timeout=300)
try:
    reply = client.execute_interactive("print(6 * 7)\n!echo from a shell", timeout=300)
    assert reply["content"]["status"] == "ok"
finally:
    client.stop_channels()
    kernel.shutdown_kernel(now=True)
