import { spawn } from "node:child_process";
import { once } from "node:events";
import { text } from "node:stream/consumers";
import { expect, test } from "vitest";
import { createEmbeddingResponse, setUpMockServer } from "../clients/openai/mock-server.ts";
import { createTestDirectory } from "../model/scratch.ts";
import { MAIN } from "./helpers.ts";

const ANSWERS = ["The rain fell on the old tin roof all night.", "A gull stole my lunch at the harbour wall."];
const ROWS = ANSWERS.map((answer) => `${JSON.stringify({ prompt: "Write a line.", answer })}\n`).join("");

async function startServer() {
  const server = await setUpMockServer(({ path, body, prompt }) => {
    if (path === "/v1/embeddings") return createEmbeddingResponse(body.input.map((input) => [1, input.length]));
    return prompt.includes("Verdict:") ? "Verdict: different" : "Start small, then close quietly.\nScore: 7";
  });
  const listKeys = () => [...new Set(server.requests.map(({ headers }) => headers.authorization))];
  return { url: server.url, listKeys };
}

async function runCli(args: string[], files = {}) {
  const env = { ...process.env, FIRST_KEY: "first-secret", SECOND_KEY: "second-secret" };
  const child = spawn(process.execPath, [MAIN, ...args], {
    cwd: createTestDirectory({ "rows.jsonl": ROWS, ...files }),
    env,
  });
  const [[exitCode], stderr] = await Promise.all([once(child, "close"), text(child.stderr), text(child.stdout)]);
  return { exitCode, stderr };
}

test("data build --teacher does not receive the key of the config's teacher", async () => {
  const [first, second] = [await startServer(), await startServer()];
  const config = `data: { sources: rows.jsonl, teacher: { url: "${first.url}", apiKeyEnv: FIRST_KEY } }`;
  await runCli(["data", "build", "base.yaml", "--layout", "reasoning", "--teacher", second.url], {
    "base.yaml": config,
  });
  expect([first.listKeys(), second.listKeys()]).toEqual([[], [undefined]]);
});

const EVAL = ["eval", "custom", "--from", "rows.jsonl", "-o", "result", "--judge-key-env", "FIRST_KEY"];

test("eval sends the judge's key to the judge's origin only", async () => {
  const [judge, equivalence, embedder] = [await startServer(), await startServer(), await startServer()];
  const servers = ["--judge", judge.url, "--equivalence", `judge:${equivalence.url}`, "--embedder", embedder.url];
  expect(await runCli([...EVAL, ...servers, "--embedder-key-env", "SECOND_KEY"])).toMatchObject({ exitCode: 0 });
  expect([judge, equivalence, embedder].map((server) => server.listKeys())).toEqual([
    ["Bearer first-secret"],
    [undefined],
    ["Bearer second-secret"],
  ]);
});

test("eval shares the judge's key with an equivalence judge of the same origin", async () => {
  const judge = await startServer();
  const servers = ["--judge", judge.url, "--equivalence", `judge:${judge.url}#small`, "--no-embedder"];
  expect(await runCli([...EVAL, ...servers])).toMatchObject({ exitCode: 0 });
  expect(judge.listKeys()).toEqual(["Bearer first-secret"]);
});

test("diversity rejects one key for two origins, and takes a key for each", async () => {
  const [embedder, judge] = [await startServer(), await startServer()];
  const command = ["diversity", "rows.jsonl", "--embedder", embedder.url, "--equivalence", `judge:${judge.url}`];
  expect(await runCli([...command, "--key-env", "FIRST_KEY"])).toMatchObject({
    exitCode: 2,
    stderr: expect.stringContaining("--key-env is ambiguous"),
  });
  await runCli([...command, "--embedder-key-env", "FIRST_KEY", "--equivalence-key-env", "SECOND_KEY"]);
  expect([embedder.listKeys(), judge.listKeys()]).toEqual([["Bearer first-secret"], ["Bearer second-secret"]]);
});
