// A real llama.cpp server, on a GGUF that the exporter made.
import { spawn } from "node:child_process";
import { createHash } from "node:crypto";
import { once } from "node:events";
import { existsSync, readdirSync, readFileSync } from "node:fs";
import { rename, rm } from "node:fs/promises";
import { type AddressInfo, createServer } from "node:net";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { setTimeout } from "node:timers/promises";
import { exportModel } from "../../src/export/export.ts";

export const SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct";

/** The path of SmolLM2-135M-Instruct as a q8_0 GGUF, made once for each state of the exporter. */
export async function exportSmolGguf() {
  const sources = join(import.meta.dirname, "../../src/export");
  const hash = createHash("sha256");
  for (const name of readdirSync(sources).sort()) hash.update(readFileSync(join(sources, name)));
  const directory = join(tmpdir(), "dpwriter-test-cache", `smol-${hash.digest("hex").slice(0, 16)}`);
  if (!existsSync(directory)) {
    const { output } = await exportModel({
      model: SMOL,
      format: "gguf",
      type: "q8_0",
      output: `${directory}-${process.pid}`,
    });
    await rename(output, directory).catch(() => rm(output, { recursive: true }));
  }
  return join(directory, "model.gguf");
}

/** Resolves once the model is loaded. `url` ends in /v1, and `origin` does not. `args` override the defaults. */
export async function startLlamaServer(gguf: string, args: string[] = []) {
  const probe = createServer().listen(0, "127.0.0.1");
  await once(probe, "listening");
  const { port } = probe.address() as AddressInfo;
  await once(probe.close(), "close");

  const defaults = ["-m", gguf, "--host", "127.0.0.1", "--port", `${port}`, "-t", "1", "-c", "4096", "--no-warmup"];
  const child = spawn("llama-server", [...defaults, ...args], { stdio: ["ignore", "ignore", "pipe"] });
  let log = "";
  let ended = false;
  child.stderr.on("data", (chunk) => {
    log = (log + chunk).slice(-4000);
  });
  child.on("error", (error) => {
    log += `${error.message}. Put llama.cpp's llama-server on PATH.`;
  });
  const closed = new Promise((resolve) => child.on("close", resolve)).then(() => {
    ended = true;
  });
  const kill = () => child.kill("SIGKILL");
  process.once("exit", kill);
  async function close() {
    process.off("exit", kill);
    kill();
    await closed;
  }

  const origin = `http://127.0.0.1:${port}`;
  const deadline = Date.now() + 120_000;
  while (!(await fetch(`${origin}/health`).catch(() => undefined))?.ok) {
    if (ended || Date.now() > deadline) {
      await close();
      throw new Error(`llama-server did not start:\n${log}`);
    }
    await setTimeout(25);
  }
  return { origin, url: `${origin}/v1`, close };
}
