// A real SkyRL server on the CPU, which scripts/install-skyrl.mjs has installed.
import { type ChildProcess, spawn } from "node:child_process";
import { once } from "node:events";
import { existsSync, openSync, readFileSync } from "node:fs";
import { type AddressInfo, createServer } from "node:net";
import { delimiter, join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { createTemporaryDirectory } from "../tiny-model.ts";

const SKYRL_DIRECTORY = join(import.meta.dirname, "../../.cache/skyrl");
const BACKEND = { max_lora_adapters: 6, max_lora_rank: 16, train_micro_batch_size: 1, sample_max_num_sequences: 8 };

async function findFreePort() {
  const server = createServer().listen(0, "127.0.0.1");
  await once(server, "listening");
  const { port } = server.address() as AddressInfo;
  server.close();
  return port;
}

export async function startSkyRl(model: string) {
  if (!existsSync(join(SKYRL_DIRECTORY, "pyproject.toml")))
    throw new Error("SkyRL is not installed: run npm run test:cluster");
  const port = await findFreePort();
  const directory = await createTemporaryDirectory();
  const url = `http://127.0.0.1:${port}`;
  const logPath = join(directory, "server.log");
  const flags = {
    host: "127.0.0.1",
    port,
    "base-model": model,
    backend: "jax",
    "backend-config": JSON.stringify(BACKEND),
    "database-url": `sqlite:///${directory}/tinker.db`,
    "checkpoints-base": join(directory, "checkpoints"),
  };
  const env = {
    ...process.env,
    PATH: join(SKYRL_DIRECTORY, "env/bin") + delimiter + process.env.PATH,
    UV_PROJECT_ENVIRONMENT: join(SKYRL_DIRECTORY, "env"),
    JAX_PLATFORMS: "cpu",
    OMP_NUM_THREADS: "1",
    // Compiling is most of the work with a model this small.
    JAX_COMPILATION_CACHE_DIR: join(SKYRL_DIRECTORY, "compiled"),
    JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS: "0",
    XLA_FLAGS: "--xla_cpu_multi_thread_eigen=false --xla_backend_optimization_level=1",
  };
  let child: ChildProcess;

  async function start() {
    // The API starts its engine by repeating the `uv run` of its parent.
    const args = ["run", "--no-sync", "-m", "skyrl.tinker.api"];
    args.push(...Object.entries(flags).flatMap(([name, value]) => [`--${name}`, `${value}`]));
    const output = openSync(logPath, "a");
    child = spawn("uv", args, { cwd: SKYRL_DIRECTORY, env, detached: true, stdio: ["ignore", output, output] });
    while (!(await fetch(`${url}/api/v1/healthz`).catch(() => undefined))?.ok) {
      if (child.exitCode !== null) throw new Error(`SkyRL did not start:\n${readFileSync(logPath, "utf8")}`);
      await sleep(200);
    }
  }

  async function kill() {
    if (child.exitCode !== null || child.signalCode !== null) return;
    process.kill(-(child.pid as number), "SIGKILL");
    await once(child, "exit");
  }

  // It has a process group of its own, which an interrupt does not reach.
  process.once("exit", kill).once("SIGINT", kill).once("SIGTERM", kill);
  await start();
  return { url, start, kill };
}
