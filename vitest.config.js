import { defineConfig } from "vitest/config";

// Child processes then strip each source file's types only once.
process.env.NODE_COMPILE_CACHE ??= `${import.meta.dirname}/node_modules/.cache/node`;

export default defineConfig({
  // As tsc does, leave `using` declarations to Node.
  oxc: { target: "esnext" },
  test: {
    // The engine computes on every core, so files run one after another.
    fileParallelism: false,
    projects: [
      {
        test: {
          name: "unit",
          include: ["test/**/*.test.ts"],
          exclude: ["test/integration/**", "test/cluster/**", "test/engine/local/backends/torch/*.test.ts"],
          testTimeout: 300_000,
          hookTimeout: 300_000,
          env: { DPWRITER_KERNELS: process.env.DPWRITER_KERNELS ?? "prebuilt" },
        },
      },
      {
        // The engine's tests again, on libtorch.
        test: {
          name: "torch",
          include: [
            "test/engine/conformance.test.ts",
            "test/engine/local/{*,backends/torch/*}.test.ts",
            "test/scoring/{classifier,embedders}.test.ts",
          ],
          testTimeout: 300_000,
          hookTimeout: 300_000,
          env: { DPWRITER_TEST_BACKEND: "torch", DPWRITER_KERNELS: "prebuilt" },
        },
      },
      {
        test: {
          name: "integration",
          include: ["test/integration/**/*.test.ts"],
          testTimeout: 900_000,
          hookTimeout: 900_000,
        },
      },
      { test: { name: "cluster", include: ["test/cluster/*.test.ts"], testTimeout: 1_800_000, hookTimeout: 900_000 } },
    ],
  },
});
