"""`python -m tests.http.beside_server MODEL COMMAND...`: run a command, with the server's address in place of {url}.

The two must be started together, because they share a network namespace that nothing else can enter.
"""

import subprocess
import sys

from mistral_serve import LLM, Settings
from testbed.server import serving
from tests.http.helpers import http_client, metric

if __name__ == "__main__":
    model, *command = sys.argv[1:]
    settings = Settings(model=model, device="cpu", quantization="none", max_in_flight=8, api_key="sesame")
    with LLM(settings) as llm, serving(llm) as url, http_client(url) as http:
        status = subprocess.run([word.replace("{url}", url) for word in command]).returncode
        faults = sum(metric(http, "http_requests_total", status=code) for code in ("500", "503"))
        print(f"requests: {metric(http, 'http_requests_total'):.0f}, of which 5xx: {faults:.0f}")
    sys.exit(status or bool(faults))
