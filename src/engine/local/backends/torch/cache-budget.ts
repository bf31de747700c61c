// Shares one device's memory among the KV caches of its open models. Each model's plan assumes that it is the only one.
import { emptyAllocatorCache, getFreeBytes } from "./runtime/cuda.ts";
import type { TorchDevice } from "./runtime/tensor.ts";

export interface CacheOwner {
  /** Drops its cache unless it is in use. */
  freeIfIdle(): void;
}

export class CacheBudget {
  private readonly device: TorchDevice;
  /** Those that hold a cache. */
  readonly owners = new Set<CacheOwner>();

  constructor(device: TorchDevice) {
    this.device = device;
  }

  freeIdleCaches(except?: CacheOwner): void {
    for (const owner of this.owners) if (owner !== except) owner.freeIfIdle();
  }

  /** A GPU's free bytes, after freeing what is only cached. */
  reclaimMemory(except?: CacheOwner): number {
    this.freeIdleCaches(except);
    emptyAllocatorCache(this.device);
    return getFreeBytes(this.device);
  }

  /** How many of `requestedBytes` the owner's cache may grow by, so that `reserveBytes` stay free. */
  requestGrowth(owner: CacheOwner, requestedBytes: number, reserveBytes: number): number {
    this.owners.add(owner);
    if (this.device.kind === "cpu" || getFreeBytes(this.device) >= requestedBytes + reserveBytes) return requestedBytes;
    return Math.min(requestedBytes, this.reclaimMemory(owner) - reserveBytes);
  }
}
