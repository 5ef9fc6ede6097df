# 3-bit caches with a dictionary of scales, against plain and searched scales, at a context of 65,536 tokens.
# Add --smoke for a trial on one span of 4,096 + 512.
command: evaluate
model: Qwen/Qwen3.5-4B
weights: nf4
text: wikitext-2:test
fit-text: wikitext-2:valid
context: 65536
scored: 4096
span-ends: [72000, 108000, 144000, 180000, 216000, 252000]
arms: [ref, q4_g32, q3_g32, q3_g32_rot, s3_g32_rot, d5_rot, d6_rot, d5_norot, d6_norot]
