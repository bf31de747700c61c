import { afterEach, beforeEach, describe, expect, test, vi } from "vitest";
import {
  assertGpuSupported,
  listNvidiaGpus,
} from "../../../../../../src/engine/local/backends/torch/install/nvidia-driver.ts";
import { expectError } from "../../../../../expect-error.ts";
import { createDriverLoader, H100, RTX_4090 } from "./mock-cuda-driver.ts";

afterEach(() => {
  vi.unstubAllEnvs();
  vi.restoreAllMocks();
});

describe("listNvidiaGpus", () => {
  test("lists the devices with their indices", () => {
    expect(listNvidiaGpus(createDriverLoader({ devices: [H100, RTX_4090] }))).toEqual([
      { index: 0, ...H100 },
      { index: 1, ...RTX_4090 },
    ]);
  });

  test.each([
    ["no driver", () => undefined],
    ["the toolkit's stub library", createDriverLoader({ initResult: 34 })],
    ["no visible device", createDriverLoader({ initResult: 100 })],
  ])("returns an empty list for %s", (_, loadDriver) => {
    expect(listNvidiaGpus(loadDriver)).toEqual([]);
  });

  test("returns an empty list from the real loader when no device is visible, with or without a driver", () => {
    vi.stubEnv("CUDA_VISIBLE_DEVICES", "-1");
    expect(listNvidiaGpus()).toEqual([]);
  });

  test("reports a driver that fails to initialise", () => {
    const listGpus = () => listNvidiaGpus(createDriverLoader({ initResult: 803 }));
    expectError(listGpus, "ERR_UNSUPPORTED", "cuInit", "803", "device=cpu");
  });
});

describe("assertGpuSupported", () => {
  beforeEach(() => {
    vi.stubEnv("DPWRITER_LIBTORCH", undefined);
    vi.spyOn(process, "platform", "get").mockReturnValue("linux");
  });

  function createCheck({ arch = "x64", computeCapability = 9, version = 13_000 }) {
    vi.spyOn(process, "arch", "get").mockReturnValue(arch);
    return () => assertGpuSupported({ index: 1, ...H100, computeCapability }, createDriverLoader({ version }));
  }

  test.each([
    ["x64", [7.5, 8, 8.6, 8.9, 9, 10, 10.3, 12, 12.1], [6.1, 7, 11, 13]],
    ["arm64", [8, 8.7, 9, 10, 11, 12.1], [7.2, 7.5, 13]],
  ])("accepts only compute capabilities that the %s build has kernels for", (arch, supported, unsupported) => {
    for (const computeCapability of supported) expect(createCheck({ arch, computeCapability })).not.toThrow();
    for (const computeCapability of unsupported)
      expectError(createCheck({ arch, computeCapability }), "ERR_UNSUPPORTED");
  });

  test("reports an unsupported GPU before an old driver", () => {
    expectError(
      createCheck({ computeCapability: 7, version: 12_080 }),
      "ERR_UNSUPPORTED",
      /GPU 1 \(NVIDIA H100\) has compute capability 7\.0.*only for 7\.5, 8\.0.*DPWRITER_LIBTORCH.*device=cpu/,
    );
  });

  test("requires a driver for the build's major CUDA version", () => {
    for (const version of [13_000, 13_020, 14_000]) expect(createCheck({ version })).not.toThrow();
    expectError(
      createCheck({ version: 12_080 }),
      "ERR_UNSUPPORTED",
      /supports CUDA 12\.8.*needs CUDA 13\.0.*release 580.*DPWRITER_LIBTORCH.*device=cpu/,
    );
  });

  test("skips the checks when DPWRITER_LIBTORCH is set", () => {
    vi.stubEnv("DPWRITER_LIBTORCH", "libtorch");
    expect(createCheck({ computeCapability: 7, version: 12_080 })).not.toThrow();
  });
});
