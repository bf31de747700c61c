import { execFile, spawn } from "node:child_process";
import { once } from "node:events";
import { join } from "node:path";
import { promisify } from "node:util";
import { expect, onTestFinished, test } from "vitest";
import { wrapText } from "../../src/cli/text.ts";
import { createChatEvents, setUpMockServer } from "../clients/openai/mock-server.ts";
import { createTestDirectory } from "../model/scratch.ts";
import { MAIN } from "./helpers.ts";

const PLAIN_WRITE_ARGUMENTS = ["write", "Write a toast.", "--plain", "-n", "2", "--api", "chat", "--model"];
const runCli = async (...args: string[]) => (await promisify(execFile)(process.execPath, [MAIN, ...args])).stdout;

test("a terminal shows partial drafts, without their control characters", async () => {
  const { url } = await setUpMockServer(({ index }) => ({
    events: createChatEvents(`\u0007Toast number ${index} begins and never ends`).slice(0, 5),
    end: "stall",
  }));
  const ttyArguments = ["--import", "data:text/javascript,process.stderr.isTTY=true"];
  const child = spawn(process.execPath, [...ttyArguments, MAIN, ...PLAIN_WRITE_ARGUMENTS, url]);
  onTestFinished(() => void child.kill("SIGKILL"));
  let stderr = "";
  child.stderr.on("data", (chunk) => {
    stderr += chunk;
  });
  for (const index of [0, 1]) await expect.poll(() => stderr, { timeout: 120_000 }).toContain(`number ${index} begins`);
  child.kill("SIGINT");
  expect((await once(child, "close"))[0]).toBe(130);
  expect(stderr).not.toContain("\u0007");
});

test("a URL without a scheme is rejected, not treated as a directory", async () => {
  const expected = { code: 2, stderr: expect.stringContaining("starts with http://") };
  await expect(runCli("write", "Write a toast.", "--model", "localhost:8080")).rejects.toMatchObject(expected);
});

test("wrapText breaks at spaces, and counts two columns per Chinese character", () => {
  expect(wrapText("one two\nthree four", 9)).toEqual(["one two", "three", "four"]);
  expect(wrapText("秋天的雨落在屋檐上", 8)).toEqual(["秋天的雨", "落在屋檐", "上"]);
});

test("diversity reads what write --json printed, from one file or from several joined", async () => {
  const { url } = await setUpMockServer(({ index }) => `To neighbour${index}!`);
  const [toasts, poems] = [
    await runCli(...PLAIN_WRITE_ARGUMENTS, url, "--json"),
    await runCli(...PLAIN_WRITE_ARGUMENTS.with(1, "Poem."), url, "--json"),
  ];
  const directory = createTestDirectory({ "one.json": toasts, "both.json": toasts + poems });
  const measureDiversity = async (name: string) =>
    JSON.parse(await runCli("diversity", join(directory, name), "--json"));
  expect(await measureDiversity("one.json")).toMatchObject({
    answers: 2,
    distinct1: 75,
    perPrompt: [{ id: "Write a toast." }],
  });
  expect(await measureDiversity("both.json")).toMatchObject({ prompts: 2, answers: 4 });
});
