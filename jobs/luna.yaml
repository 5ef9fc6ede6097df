# LUNA-100M in five weight formats, with a GGUF file for each of llama.cpp's. For a checkpoint of your own, add
# --model FILE.pt.
command: weights
model: luna-100m
tokenizer: EleutherAI/pythia-160m
formats: F16,Q8_0,Q4_K_M,Q4_0,int4_g32
max-tokens: 80
temperature: 0.7
top-k: 40
