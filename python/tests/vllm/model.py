"""The models that the tests serve. Running this file downloads them."""

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# MODEL's nine heads cannot be split between two ranks.
TP2_MODEL = "distilbert/distilgpt2"

if __name__ == "__main__":
    from huggingface_hub import snapshot_download

    for name in (MODEL, TP2_MODEL):
        snapshot_download(name, allow_patterns=["*.json", "*.safetensors", "merges.txt"], ignore_patterns=["*/*"])
