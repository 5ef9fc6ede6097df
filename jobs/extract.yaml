# Every head's attention and every router's logits, over the model's trained length. The matrices are 8 GiB in fp16.
# For 5,000 tokens, add --length 5000 --allow-long.
command: extract
model: allenai/OLMoE-1B-7B-0924
weights: nf4_double
text: wikitext-2:train
length: 4096
npz: true
