// Generate greedily from an exported folder, in Node.js.
//
//     npm install && node generate.mjs FOLDER PROMPT [NEW_TOKENS]

import { readFileSync } from "node:fs";
import { join } from "node:path";
import { Tokenizer } from "@huggingface/tokenizers";
import ort from "onnxruntime-node";

const [folder, prompt, newTokens = 32] = process.argv.slice(2);
const read = (name) => JSON.parse(readFileSync(join(folder, name), "utf8"));
const { layout, step, evictions, report } = read("manifest.json");

const sessions = {};
const session = (file) => (sessions[file] ??= ort.InferenceSession.create(join(folder, file)));
const integers = (values, dims) => new ort.Tensor("int64", values.map(BigInt), dims);
const ARRAYS = {
  float32: Float32Array, float16: Uint16Array, int64: BigInt64Array, int32: Int32Array,
  uint8: Uint8Array,
};

const state = {}; // for one row
for (const t of [...layout.groups.flatMap((group) => group.tensors), ...layout.carried]) {
  const data = new ARRAYS[t.dtype](t.shape.reduce((a, b) => a * b, 1));
  if (t.initial === "slot") data.forEach((_, i) => (data[i] = i % t.shape[1]));
  state[t.name] = new ort.Tensor(t.dtype, data, [1, ...t.shape]);
}
let seen = 0;

/** Evict where it is due, and return how many tokens the next step may take. */
async function makeRoom() {
  let room = step.max_tokens;
  for (const entry of evictions) {
    const { slots, tensors } = layout.groups[entry.group];
    const past = seen - slots;
    if (past >= 0 && past % layout.chunk === 0) {
      const field = (t) => t.name.slice(t.name.indexOf("_") + 1);
      const inputs = { seen: integers([seen], [1]) };
      for (const t of tensors) inputs[field(t)] = state[t.name].reshape(t.shape);
      const results = await (await session(past ? entry.later : entry.first)).run(inputs);
      for (const t of tensors) state[t.name] = results[`new_${field(t)}`].reshape([1, ...t.shape]);
    }
    room = Math.min(room, past < 0 ? -past : layout.chunk - (past % layout.chunk));
  }
  return room;
}

/** Add tokens to the state, and return the likeliest next one. */
async function feed(tokens) {
  if (report.limit && seen + tokens.length > report.limit.tokens) {
    throw new Error(`too long: ${report.limit.reason}`);
  }
  let logits;
  while (tokens.length) {
    const count = Math.min(await makeRoom(), tokens.length);
    const given = { ...state, tokens: integers(tokens.slice(0, count), [1, count]) };
    for (const [name, value] of Object.entries({ seen, start: seen, count, pick: count - 1 })) {
      given[name] = integers([value], [1]);
    }
    const inputs = Object.fromEntries(step.inputs.map(({ name }) => [name, given[name]]));
    const results = await (await session(step.file)).run(inputs);
    for (const name in state) state[name] = results[`new_${name}`] ?? state[name];
    [logits, tokens, seen] = [results.logits.data, tokens.slice(count), seen + count];
  }
  return logits.reduce((best, x, i) => (x > logits[best] ? i : best), 0);
}

if (step.outputs[0].dtype !== "float32") throw new Error("this example takes a float32 export");
const tokenizer = new Tokenizer(read("tokenizer.json"), read("tokenizer_config.json"));
const ends = [read("generation_config.json").eos_token_id].flat();
const reply = [await feed(tokenizer.encode(prompt).ids)];
while (reply.length < newTokens && !ends.includes(reply.at(-1))) {
  reply.push(await feed(reply.slice(-1)));
}
const asWritten = { skip_special_tokens: true, clean_up_tokenization_spaces: false };
console.log(tokenizer.decode(reply, asWritten));
