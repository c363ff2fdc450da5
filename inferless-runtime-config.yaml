# The container: Python 3.10, with a pin for each library that app.py reaches. `make test-runtime` tests exactly these.
# Use == only. The pins reach a shell unquoted, where >= would be a redirection.
build:
  cuda_version: "12.4.1"
  system_packages:  # our kernels are built with these at first use; without them, answers are slower
    - gcc
    - python3-dev
  python_packages:
    - torch==2.7.1  # built for CUDA 12; the newest needs a later driver than the platform documents
    - torchvision==0.22.1
    - transformers==5.20.2
    - accelerate==1.15.0
    - bitsandbytes==0.50.2
    - safetensors==0.8.0
    - huggingface_hub==2.8.0
    - hf_transfer==0.1.9
    - mistral-common==1.12.0
    - opencv-python-headless==4.11.0.86
    - tokenizers==0.23.3
    - jinja2==3.1.6
    - llguidance==1.9.1
    - jsonschema==4.26.0
    - referencing==0.37.0
    - babel==2.19.0
    - pillow==12.3.0
    - pi-heif==1.4.0
    - pypdfium2==5.16.1
    - python-docx==1.2.0
    - lxml==6.2.1
    - openpyxl==3.1.5
    - tinyhtml5==2.1.0
    - tinycss2==1.5.1
    - cssselect2==0.10.1
    - webencodings==0.6.1
    - httpx2==2.14.0
    - safehttpx==0.2.3
    - inferless==0.2.15
    - numpy==1.26.4  # the SDK demands numpy 1
    - pydantic==2.14.4
    - pydantic-settings==2.15.0
    - typing_extensions==4.16.0
    - filelock==4.1.0
    - psutil==7.2.2
    - tqdm==4.70.2
