"""Scripts that time work inside a process of their own, and print one figure."""

NAMES_PER_SECOND = """
import jaxgpt, time
jaxgpt.enable_cache()
run = jaxgpt.train()
run.sample(count=200_000)
began = time.perf_counter()
print(len(run.sample(count=200_000, seed=1)) ** -1 * (time.perf_counter() - began))
"""
DECODE = """
import sys, time
program, source, batch = sys.argv[1], sys.argv[2], int(sys.argv[3])
length, prompt = 64, "The meaning of life is"
if program == "transformers":
    import transformers
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype="float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    inputs = tokenizer([prompt] * batch, return_tensors="pt")
    options = {"min_new_tokens": length, "max_new_tokens": length, "do_sample": True, "top_k": 0}
    write = lambda: model.generate(**inputs, **options)[:, -length:]
else:
    import jaxgpt
    jaxgpt.enable_cache()
    run = jaxgpt.load(source)
    options = {"count": batch, "length": length, "temperature": 1, "top_k": 0, "top_p": 1}
    write = lambda: [sample.tokens for sample in run.sample(prompt=prompt, **options)]
write()
began = time.perf_counter()
rows = write()
print((time.perf_counter() - began) / max(map(len, rows)))  # Ours may meet their end token.
"""
FINE_TUNE = """
import json, sys, time, torch, transformers
source, batch, data, steps = sys.argv[1], int(sys.argv[2]), sys.argv[3], int(sys.argv[4])
model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype="float32").train()
if data.isdigit():
    batches = [(ids, ids) for ids in torch.randint(1000, (steps, batch, int(data)))]
else:  # Each batch is padded to its longest example. Padding on the right needs no mask.
    encode, rows = transformers.AutoTokenizer.from_pretrained(source).encode, []
    for pair in map(json.loads, open(data)):
        prompt, answer = encode(pair["prompt"] + "\\n"), [*encode(pair["answer"]), 0]
        rows.append(torch.tensor([prompt + answer, [-100] * len(prompt) + answer]).T)
    pad = lambda rows: torch.nn.utils.rnn.pad_sequence(rows, True, -100).unbind(-1)
    batches = [pad(rows[step * batch :][:batch]) for step in range(steps)]
optimizer = torch.optim.AdamW(model.parameters(), 7e-5, weight_decay=0, fused=True)
ends = []
for ids, labels in batches:
    model(ids.clamp(0), labels=labels, use_cache=False).loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
    optimizer.step()
    optimizer.zero_grad()
    ends.append(time.perf_counter())
print((ends[-1] - ends[0]) / (steps - 1))  # The first step allocates.
"""
FROM_PYTHON = """
import json, sys, jaxgpt
jaxgpt.setup()
pairs = [(pair["prompt"], pair["answer"]) for pair in map(json.loads, open(sys.argv[1]))]
jaxgpt.train(data=pairs, stop_at=0).frame()
"""
