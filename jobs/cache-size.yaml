# The bytes of Qwen2.5-0.5B's cache, measured and projected. Only config.json is downloaded.
command: size
model: Qwen/Qwen2.5-0.5B-Instruct@7ae557604adf67be50417f59c2c2f167def9a775
batch: 8
length: 32768
