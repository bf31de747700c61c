// Installs the SkyRL server that `npm run test:cluster` starts, under .cache/skyrl. It needs micromamba on PATH.
import { execFileSync } from "node:child_process";
import { existsSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";

// This flax cannot be imported with jax 0.12.
const PACKAGES = ["skyrl[tinker,jax]==0.4.0", "flax==0.12.12", "jax==0.11.2", "optax==0.2.9", "tinker==0.25.0"];
// SkyRL starts its engine with `uv run --extra tinker --extra jax`, so the directory is a project with those extras.
const PROJECT = `[project]
name = "test-server"
version = "0"
requires-python = ">=3.12"
dependencies = ${JSON.stringify(PACKAGES)}
optional-dependencies = { tinker = [], jax = [] }
`;

const installDirectory = join(import.meta.dirname, "../.cache/skyrl");
const environmentDirectory = join(installDirectory, "env");
const projectPath = join(installDirectory, "pyproject.toml");
const runCommand = (program, ...args) => execFileSync(program, args, { stdio: "inherit" });

if (!existsSync(projectPath) || readFileSync(projectPath, "utf8") !== PROJECT) {
  // SkyRL imports torch, whose build on PyPI brings several gigabytes of CUDA.
  const tools = ["python=3.12", "uv", "pytorch-cpu"];
  if (!existsSync(join(environmentDirectory, "bin/uv")))
    runCommand("micromamba", "create", "-qy", "-p", environmentDirectory, "-c", "conda-forge", ...tools);
  runCommand(
    join(environmentDirectory, "bin/uv"),
    "pip",
    "install",
    "--quiet",
    "--python",
    join(environmentDirectory, "bin/python"),
    ...PACKAGES,
  );
  writeFileSync(projectPath, PROJECT);
}
