// Runs of release 0.1.0 resume on the rows and labels that its reader gave.
import { appendFileSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { expect, test } from "vitest";
import { rl, sft } from "../../src/index.ts";
import { readRunRecord } from "../../src/run/directory.ts";
import { formatJsonl } from "../data/helpers.ts";
import { copyReleasedRuns } from "../run/released-runs.ts";

const plan = { goal: "g", info: "i" };
const parts = { plan, reasoning: "r" };
const user = { role: "user", content: "a" };
const assistant = { role: "assistant", content: "b" };
/** The current reader treats each of these differently. */
const ROWS = [
  { prompt: "label", completion: "b", label: false, ...parts },
  { messages: [user, { ...assistant, loss: false }], ...parts },
  { messages: [assistant, user, assistant], ...parts },
  { chosen: [user, assistant], rejected: [user, assistant], ...parts },
  { prompt: "think", completion: "r</think>b", ...parts },
  { prompt: "[INST] a [/INST]", completion: "b</s>", ...parts },
  { prompt: "surrogate", completion: "b\ud83d", ...parts },
  { prompt: "写 a b c", completion: "b", ...parts },
  { prompt: "list", completion: ["b"], ...parts },
];

/** As if the release had started the stage with ROWS appended to its data. It computed each `digest` below. */
function appendRows(root, dataFile, stageDirectory, key, digest) {
  appendFileSync(join(root, dataFile), formatJsonl(ROWS));
  const path = join(root, stageDirectory, "stage.json");
  const stage = JSON.parse(readFileSync(path, "utf8"));
  stage.settings[key] = digest;
  writeFileSync(path, JSON.stringify(stage));
}

test("a cold start resumes on the same token ids, and reports that the current reader differs", async () => {
  const root = copyReleasedRuns();
  appendRows(root, "data.jsonl", "full/sft", "digest of the data", "2ba4169eea6262f1");
  const messages = [];
  const result = await sft({
    config: join(root, "full/config.yaml"),
    onProgress: ({ message }) => messages.push(message),
  });
  expect(result.sft).toBe(join(root, "full/sft/step-000120"));
  expect(messages).toContainEqual(expect.stringContaining("keeps reading the data as release 0.1.0 did"));
  expect(await readRunRecord(join(root, "full"))).toMatchObject({ readerVersion: 1 });
});

test("RL resumes on the same prompts", async () => {
  const root = copyReleasedRuns();
  appendRows(root, "prompts.jsonl", "lora/rl", "digest of the prompts", "0f9428b7405698cb");
  // Its record has the digest of the same prompts, as the validation set.
  rmSync(join(root, "lora/rl/best"), { recursive: true });
  expect((await rl({ config: join(root, "lora/config.yaml") })).rl).toBe(join(root, "lora/rl/step-000003"));
});

test("the same config with a new output uses the current reader", async () => {
  const root = copyReleasedRuns();
  const output = join(root, "new");
  await sft({ config: join(root, "full/config.yaml"), overrides: [`output=${output}`, "sft.steps=1"] });
  expect(await readRunRecord(output)).toMatchObject({ readerVersion: 2 });
});
