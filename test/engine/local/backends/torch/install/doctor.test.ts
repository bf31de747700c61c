import { readdirSync } from "node:fs";
import { join } from "node:path";
import { afterEach, beforeEach, describe, expect, test, vi } from "vitest";
import { loadCudaDriver } from "../../../../../../src/engine/local/backends/torch/install/cuda-driver-api.ts";
import { openTorchBackend } from "../../../../../../src/engine/local/backends/torch/open-backend.ts";
import { diagnoseCuda } from "../../../../../../src/engine/local/doctor.ts";
import { openBackend, resolveTarget } from "../../../../../../src/engine/local/open-backend.ts";
import { expectError } from "../../../../../expect-error.ts";
import { createTestDirectory } from "../../../../../model/scratch.ts";
import { createDriverLoader, H100, RTX_4090 } from "./mock-cuda-driver.ts";

vi.mock("../../../../../../src/engine/local/backends/torch/install/cuda-driver-api.ts", async (importOriginal) => ({
  ...(await importOriginal()),
  loadCudaDriver: vi.fn(),
}));
vi.mock("../../../../../../src/engine/local/backends/torch/open-backend.ts", () => ({ openTorchBackend: vi.fn() }));

const mockDriver = (options) => vi.mocked(loadCudaDriver).mockImplementation(createDriverLoader(options));

beforeEach(() => {
  vi.stubEnv("DPWRITER_CACHE", createTestDirectory({}));
  vi.stubEnv("DPWRITER_KERNELS", undefined);
  vi.stubEnv("DPWRITER_LIBTORCH", undefined);
  vi.spyOn(process, "platform", "get").mockReturnValue("linux");
});

afterEach(() => {
  vi.unstubAllEnvs();
  vi.resetAllMocks();
  vi.restoreAllMocks();
});

describe("resolveTarget", () => {
  test.each([
    [1, "auto", undefined, "torch cuda:0"],
    [1, "auto", "ggml", "ggml auto"],
    [1, "cuda", undefined, "torch cuda:0"],
    [1, "cuda:01", "ggml", "torch cuda:1"],
    [1, "cpu", undefined, "ggml cpu"],
    [1, "cpu", "torch", "torch cpu"],
    [1, "vulkan", "torch", "ggml vulkan"],
    [0, "auto", undefined, "ggml auto"],
    [0, "auto", "torch", "torch cpu"],
  ])("with %i GPUs, device=%s and backend=%s give %s", (gpuCount, device, backend, expected) => {
    mockDriver({ devices: Array(gpuCount).fill(H100) });
    const target = resolveTarget({ device, backend });
    expect(`${target.backend} ${target.device}`).toBe(expected);
  });

  test.each([
    ["ggml", "cuda"],
    ["torch", "metal"],
  ])("openBackend rejects backend=%s with device=%s", async (backend, device) => {
    await expectError(openBackend({ backend, device }, {}), "ERR_INVALID_SETTING", backend, `device=${device}`);
  });
});

describe("diagnoseCuda", () => {
  test("has one cuda row if there is no driver", async () => {
    const { devices, libtorch, auto } = await diagnoseCuda();
    expect(devices).toEqual([{ kind: "cuda", problem: "no NVIDIA GPU or driver was found" }]);
    expect([libtorch.kind, auto]).toEqual(["cpu", undefined]);
  });

  test("lists the GPUs and the download's size, and downloads nothing", async () => {
    mockDriver({ devices: [H100, { ...RTX_4090, computeCapability: 6.1 }] });
    const { devices, libtorch, auto } = await diagnoseCuda();
    expect(devices).toEqual([
      { kind: "cuda:0", description: H100.name, memoryBytes: 85e9 },
      { kind: "cuda:1", description: RTX_4090.name, memoryBytes: 25e9, problem: expect.stringMatching(/ty 6\.1/) },
    ]);
    expect(libtorch.downloadBytes).toBeGreaterThan(1e9);
    expect(auto).toBe("cuda:0");
    expect(openTorchBackend).not.toHaveBeenCalled();
    expect(readdirSync(process.env.DPWRITER_CACHE)).toEqual([]);
  });

  test.each([
    [{ initResult: 803 }, "cuda", /driver is installed but does not work/],
    [{ version: 12_080 }, "cuda:0", /supports CUDA 12\.8/],
  ])("reports the driver %j, on which auto fails too", async (driver, kind, problem) => {
    mockDriver(driver);
    expect(await diagnoseCuda()).toMatchObject({
      devices: [{ kind, problem: expect.stringMatching(problem) }],
      auto: kind,
    });
  });

  test("DPWRITER_KERNELS keeps auto off a GPU, which is still listed", async () => {
    mockDriver({});
    vi.stubEnv("DPWRITER_KERNELS", "prebuilt");
    expect(await diagnoseCuda()).toMatchObject({ devices: [{ kind: "cuda:0" }], auto: undefined });
  });

  test("reports a DPWRITER_LIBTORCH without CUDA", async () => {
    mockDriver({});
    vi.stubEnv("DPWRITER_LIBTORCH", createTestDirectory({ "libtorch_cpu.so": "" }));
    const problem = expect.stringMatching(/^DPWRITER_LIBTORCH: .* not a CUDA build/);
    expect(await diagnoseCuda()).toMatchObject({ devices: [{ problem }], libtorch: { problem } });
  });

  test("measures each GPU if libtorch is installed, and reports one that does not open", async () => {
    mockDriver({ devices: [H100, RTX_4090] });
    const directory = createTestDirectory({ "lib/libtorch_cpu.so": "", "lib/libtorch_cuda.so": "" });
    vi.stubEnv("DPWRITER_LIBTORCH", directory);
    vi.mocked(openTorchBackend).mockImplementation(async (gpuIndex) => {
      if (gpuIndex === 1) throw new Error("out of memory");
      return { measureSpeed: async () => ({ gigaflops: 700 }), withLock: (action) => action(), releaseWorkspace() {} };
    });
    expect(await diagnoseCuda()).toMatchObject({
      devices: [{ gigaflops: 700 }, { problem: "out of memory" }],
      libtorch: { kind: "cuda", directory: join(directory, "lib"), downloadBytes: 0 },
    });
  });
});
