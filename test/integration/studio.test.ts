// The built page in real Chromium, on the local engine.
import { spawn } from "node:child_process";
import { once } from "node:events";
import { cpSync, existsSync, readFileSync } from "node:fs";
import { delimiter, join } from "node:path";
import { type Browser, chromium } from "playwright-core";
import { afterAll, beforeAll, expect, it, onTestFinished } from "vitest";
import { readExamples, readMetrics } from "../../src/index.ts";
import { createChatEvents, setUpMockServer } from "../clients/openai/mock-server.ts";
import { openStudio, writeFixture, writeRunFixture } from "../studio/helpers.ts";
import { createTemporaryDirectory } from "../tiny-model.ts";
import { createTinyConfig, getTinyRun } from "../tiny-task.ts";

const PATIENT = { timeout: 120_000 };
let browser: Browser;

beforeAll(async () => {
  const found = (process.env.PATH ?? "").split(delimiter).map((directory) => join(directory, "chromium"));
  const executablePath = found.find(existsSync);
  if (!executablePath) throw new Error("These tests need `chromium` on PATH");
  browser = await chromium.launch({ executablePath });
});
afterAll(() => browser?.close());

/** The test fails if the page throws, violates its content security policy or sends a cross-origin request. */
async function openPage(url: string) {
  const context = await browser.newContext({ permissions: ["clipboard-read", "clipboard-write"] });
  const page = await context.newPage();
  const faults: string[] = [];
  page.setDefaultTimeout(PATIENT.timeout);
  page.on("pageerror", (error) => faults.push(error.message));
  page.on("console", (message) => /Content Security/i.test(message.text()) && faults.push(message.text()));
  page.on("request", (request) => new URL(request.url()).origin !== new URL(url).origin && faults.push(request.url()));
  onTestFinished(async () => {
    await context.close();
    expect(faults).toEqual([]);
  });
  await page.goto(url);
  const button = (name: string | RegExp) => page.getByRole("button", { name, exact: true }).first();
  async function write(prompt: string) {
    await page.getByLabel("Model").locator("option").first().waitFor({ state: "attached" });
    await page.getByLabel("Prompt").fill(prompt);
    await page.keyboard.press("Control+Enter");
  }
  async function readDownload(name: string | RegExp) {
    const [download] = await Promise.all([page.waitForEvent("download"), button(name).click()]);
    const file = join(await createTemporaryDirectory(), download.suggestedFilename());
    await download.saveAs(file);
    return file;
  }
  const overflows = () => page.evaluate("document.documentElement.scrollWidth > innerWidth");
  return { page, button, write, readDownload, overflows };
}

it("writes, steers, exports, and keeps the work over a reload", async () => {
  const { url, runs } = await openStudio();
  cpSync(await getTinyRun(), join(runs, "tiny"), { recursive: true });
  const { page, button, write, readDownload, overflows } = await openPage(url);
  const texts = (selector: string) => page.locator(selector).allTextContents();
  expect(page.url()).not.toContain("token");
  await page.getByLabel("Compare with plain sampling").check();
  await write("write a poem");
  await button("More, unlike these").waitFor();
  expect([(await texts(".kept")).length, (await texts(".rejected")).length]).toEqual([5 * 4, 5 * 12]);
  expect(await texts("[title^='Distinct words'] dd")).toEqual([1, 2].map(() => expect.stringMatching(/^\d+\.\d$/)));
  const answers = await texts(".prose");
  expect(answers).toHaveLength(8);

  await button("Copy").click();
  await button("Copied").waitFor();
  expect(await page.evaluate("navigator.clipboard.readText()")).toBe(answers[0]);
  expect(readFileSync(await readDownload("Save"), "utf8")).toBe(answers[0]);
  await button(/Favourite/).click();
  await page.reload();
  await button("More, unlike these").waitFor();
  expect(await texts(".prose")).toEqual(answers);
  const goal = (await texts(".kept .text"))[0];
  const { rows } = await readExamples(await readDownload("Export favourites (1)"));
  expect(rows.map(({ example }) => example)).toMatchObject([
    { instruction: "write a poem", plan: { goal }, answer: answers[0] },
  ]);

  // By keyboard: the second aspect of the first plan, edited.
  await page.locator(".kept").nth(4).press("Enter");
  await page.getByLabel("Text of the aspect").fill("show that fox closely");
  await button("Branch from here").press("Enter");
  await page.getByText("2 pinned").waitFor();
  await button("More, unlike these").waitFor();
  expect(await texts(".pinned .text")).toEqual([goal, "show that fox closely"]);
  expect((await texts("mark")).length).toBeGreaterThan(0);
  await button("More, unlike these").click();
  await page.getByText("unlike 4").waitFor();
  await button("More, unlike these").waitFor();

  await page.setViewportSize({ width: 380, height: 700 });
  expect(await overflows()).toBe(false);
});

it("shows a model's markup as text, and cancels when the page closes", async () => {
  const reply = '<img src="x"><b>秋天的雨落在屋檐上</b>';
  let stalls = false;
  const server = await setUpMockServer(({ prompt, index }) => {
    if (stalls) return { events: createChatEvents(reply).slice(0, 2), end: "stall" };
    const options = Array.from({ length: 16 }, (_, i) => `<b>option</b> number ${i} of call ${index}`);
    return prompt.includes("options") ? JSON.stringify({ options }) : reply;
  });
  const { url } = await openStudio({ models: [{ url: server.url, api: "chat" }] });
  const { page, button, write } = await openPage(url);
  await write("A poem in Chinese");
  await button("More, unlike these").waitFor();
  expect(await page.locator(".prose:lang(zh)").first().textContent()).toBe(reply);
  expect(await page.locator("main img, .prose b, .node b").count()).toBe(0);

  stalls = true;
  await expect.poll(() => server.load.now, PATIENT).toBe(0);
  await write("再写一首");
  await expect.poll(() => server.load.now, PATIENT).toBeGreaterThan(0);
  await page.close();
  await expect.poll(() => server.load.now, PATIENT).toBe(0);
});

it("starts, stops and resumes a run, opens a step, and overlays a long run", async () => {
  const { url, runs } = await openStudio();
  writeFixture(join(runs, "tiny.json"), await createTinyConfig({ model: await getTinyRun(), sft: undefined }));
  const { page, button, overflows } = await openPage(url);
  const steps = async () => (await readMetrics(join(runs, "first/rl"))).map(({ step }) => step);
  await page.getByRole("link", { name: "Runs" }).click();
  await button("Start a recipe").click();
  await page.getByLabel("Name").fill("first");
  await page.getByLabel(/^Recipe/).selectOption("tiny.json");
  await page.getByLabel("RL steps").fill("5000");
  await button("Start").click();
  await page.getByRole("img", { name: /^Quality: first went from \d/ }).waitFor();
  await button("Stop").click();
  await button("Resume").waitFor();
  const stoppedAt = (await steps()).length;
  await button("Resume").click();
  await page.getByText(`resuming after step ${stoppedAt}`).first().waitFor({ state: "attached" });
  await expect.poll(async () => (await steps()).length, PATIENT).toBeGreaterThan(stoppedAt);
  await button("Stop").click();
  await button("Resume").waitFor();
  expect((await steps()).every((step, i) => step === i + 1)).toBe(true);

  await page.getByLabel(/^Step, of/).fill("1");
  await page.keyboard.press("Enter");
  const { samples } = JSON.parse(
    readFileSync(join(runs, "first/rl/rollouts/step-000001.jsonl"), "utf8").split("\n")[0],
  );
  const rewards = () => page.locator("[title^='r, from'] dd").allTextContents();
  await expect.poll(rewards, PATIENT).toEqual(samples.map(({ reward }) => reward.toFixed(2)));
  expect(await page.locator(".kept").count()).toBe(20);

  writeRunFixture(join(runs, "long"), 10_000);
  await page.getByLabel("Overlay long").check();
  await page.getByRole("img", { name: /^Quality: first went .*; long went from 10 to 11$/ }).waitFor();
  expect(await page.getByRole("table", { name: "stories" }).getByRole("cell").textContent()).toBe(
    "61.23 [58.00, 64.50]",
  );
  await page.setViewportSize({ width: 380, height: 700 });
  await expect.poll(overflows, PATIENT).toBe(false);
});

it("is started by the command, explains a missing token, and exits on Ctrl-C", async () => {
  const main = join(import.meta.dirname, "../../src/cli/main.ts");
  const child = spawn(process.execPath, [main, "studio", "--port", "0", "--runs", await createTemporaryDirectory()]);
  onTestFinished(() => void child.kill("SIGKILL"));
  const [printed] = await once(child.stdout, "data");
  const url = `${printed}`.match(/http\S+/)?.[0] as string;
  const { page } = await openPage(new URL(url).origin);
  expect(await page.getByRole("alert").textContent()).toContain("Open the link");
  await page.goto(url);
  await page.getByLabel("Model").locator("option").waitFor({ state: "attached" });
  child.kill("SIGINT");
  expect((await once(child, "exit"))[0]).toBe(0);
});
