// Bookkeeping of the KV cache; no tensors. A node is a run of tokens in consecutive slots, and a sequence is the path
// from the root to its last node. Sequences that share a node read one copy of it.
import { commonPrefixLength, range } from "../../../../../util/numbers.ts";
import { ExtentAllocator } from "./extent-allocator.ts";

/** A longer node would be one long serial loop of the attention kernel, and would reserve more unused slots. */
export const MAX_NODE_TOKENS = 256;
/** Receives the keys and values that nothing reads, such as those of padding rows. */
export const SCRATCH_SLOT = 0;
const MIN_SLOT_COUNT = 4096;
const GROWTH_FACTOR = 1.5;

export interface CacheNode {
  parent?: CacheNode;
  children: Set<CacheNode>;
  tokens: number[];
  /** Its slots, of which `tokens` fill the first. */
  start: number;
  capacity: number;
  /**
   * Whether later prefixes may use it in place. If not, they copy it, so that a path that grows by a few tokens at a time
   * does not become many short nodes, each of which costs the attention kernel a whole tile.
   */
  isShareable: boolean;
  /** Its keys and values are yet to be written, later in this step. */
  isPending: boolean;
  /** Sequences that end in it, and children that have users. */
  userCount: number;
  /** The call that created it. */
  call?: object;
}

export interface InsertedPrefix {
  /** It has one user, which the caller releases. */
  leaf: CacheNode;
  /** The slot of each token. */
  slots: number[];
  /** The first `sharedLength` tokens are in existing nodes. The next ones are to be copied from `sourceSlots`. */
  sharedLength: number;
  sourceSlots: number[];
}

export interface GrowthPolicy {
  /** Whether to evict the node rather than grow the cache. */
  isStale(node: CacheNode): boolean;
  /** How many of `slotCount` further slots the device has memory for. */
  grantSlots(slotCount: number): number;
}

interface Match {
  /** All but the last match completely. */
  path: CacheNode[];
  length: number;
  /** How many nodes at the start of the path can be used in place. */
  sharedCount: number;
}

export class PrefixTree {
  /** It falls if the policy grants less than the cache asks for. */
  maxSlotCount: number;
  private readonly policy: GrowthPolicy;
  /** What the first growth asks for. */
  private readonly initialSlotCount: number;
  /** Slots that the cache must have. */
  slotCount = SCRATCH_SLOT + 1;
  /** Slots of the nodes that have users. */
  usedSlotCount = 0;
  private readonly root = createNode(undefined, 0, 0);
  private readonly allocator = new ExtentAllocator();
  /** Nodes with neither users nor children, least recently used first. */
  private readonly evictable = new Set<CacheNode>();

  constructor(maxSlotCount: number, policy: GrowthPolicy, initialSlotCount = 0) {
    this.maxSlotCount = maxSlotCount;
    this.policy = policy;
    this.initialSlotCount = initialSlotCount;
  }

  /** Undefined if it does not fit. With `force`, the cache grows past its limit instead. */
  insertPrefix(tokens: readonly number[], call: object, force: boolean): InsertedPrefix | undefined {
    const { path, length, sharedCount } = findLongestMatch(this.root, tokens, 0, true);
    const slots = path.slice(0, sharedCount).flatMap(listSlots);
    const sharedLength = slots.length;
    // The last token has to run through the model in any case, to give the next one's probabilities.
    const cachedLength = Math.max(sharedLength, Math.min(length, tokens.length - 1));
    const sourceSlots = path
      .slice(sharedCount)
      .flatMap(listSlots)
      .slice(0, cachedLength - sharedLength);

    let leaf = path[sharedCount - 1] ?? this.root;
    this.acquire(leaf);
    const created: CacheNode[] = [];
    for (let start = sharedLength; start < tokens.length; start += MAX_NODE_TOKENS) {
      const end = Math.min(tokens.length, start + MAX_NODE_TOKENS);
      const node = this.appendNode(leaf, end - start, call, force);
      if (!node) {
        this.release(leaf);
        for (const unwritten of created.reverse()) this.evict(unwritten);
        return undefined;
      }
      const isMostlyNew = 2 * (end - cachedLength) >= end - start;
      Object.assign(node, { tokens: tokens.slice(start, end), isPending: true });
      node.isShareable = isMostlyNew || end - start === MAX_NODE_TOKENS;
      slots.push(...listSlots(node));
      created.push(node);
      leaf = node;
    }
    return { leaf, slots, sharedLength, sourceSlots };
  }

  /** Adds an empty node, and moves one user from `parent` to it. Undefined if it does not fit. */
  appendNode(parent: CacheNode, capacity: number, call: object, force: boolean): CacheNode | undefined {
    const start = this.allocate(capacity, force);
    if (start === undefined) return undefined;
    const node = createNode(parent, start, capacity, call);
    parent.children.add(node);
    this.acquire(node);
    this.release(parent);
    return node;
  }

  /** Returns the token's slot. */
  appendToken(node: CacheNode, token: number): number {
    node.isShareable = node.tokens.push(token) === MAX_NODE_TOKENS;
    return node.start + node.tokens.length - 1;
  }

  acquire(node: CacheNode): void {
    if (node.userCount++ > 0 || !node.parent) return;
    this.usedSlotCount += node.capacity;
    this.evictable.delete(node);
    this.acquire(node.parent);
  }

  /** A node without users frees its unfilled slots, and stays until it is evicted. */
  release(node: CacheNode): void {
    if (--node.userCount > 0 || !node.parent) return;
    this.usedSlotCount -= node.capacity;
    this.allocator.free(node.start + node.tokens.length, node.capacity - node.tokens.length);
    node.capacity = node.tokens.length;
    if (node.children.size === 0) this.evictable.add(node);
    this.release(node.parent);
  }

  private allocate(length: number, force: boolean): number | undefined {
    let start = this.allocator.allocate(length);
    if (start !== undefined) return start;
    if (this.slotCount < this.maxSlotCount) {
      for (const node of this.evictable) if (this.policy.isStale(node)) this.evict(node);
      start = this.allocator.allocate(length);
    }
    if (start === undefined && this.slotCount < this.maxSlotCount) {
      const target = Math.min(
        this.maxSlotCount,
        Math.max(MIN_SLOT_COUNT, this.initialSlotCount, Math.ceil(GROWTH_FACTOR * this.slotCount)),
      );
      this.growTo(this.slotCount + Math.max(0, this.policy.grantSlots(target - this.slotCount)));
      if (this.slotCount < target) this.maxSlotCount = this.slotCount;
      start = this.allocator.allocate(length);
    }
    for (const node of this.evictable) {
      if (start !== undefined) break;
      this.evict(node);
      start = this.allocator.allocate(length);
    }
    if (start !== undefined || !force) return start;
    this.growTo(this.slotCount + length);
    return this.allocator.allocate(length);
  }

  private growTo(slotCount: number): void {
    this.allocator.free(this.slotCount, slotCount - this.slotCount);
    this.slotCount = slotCount;
  }

  private evict(node: CacheNode): void {
    const parent = node.parent as CacheNode;
    this.evictable.delete(node);
    this.allocator.free(node.start, node.capacity);
    parent.children.delete(node);
    if (parent.parent && parent.children.size === 0 && parent.userCount === 0) this.evictable.add(parent);
  }
}

function createNode(parent: CacheNode | undefined, start: number, capacity: number, call?: object): CacheNode {
  return {
    parent,
    children: new Set(),
    tokens: [],
    start,
    capacity,
    isShareable: false,
    isPending: false,
    userCount: 0,
    call,
  };
}

function listSlots({ start, tokens }: CacheNode): number[] {
  return range(tokens.length, start);
}

/** The path below `parent` that holds the most of `tokens` from `offset` on. Of equal ones, that which shares more. */
function findLongestMatch(parent: CacheNode, tokens: readonly number[], offset: number, canShare: boolean): Match {
  let best: Match = { path: [], length: 0, sharedCount: 0 };
  const nextTokens = tokens.slice(offset, offset + MAX_NODE_TOKENS);
  for (const node of parent.children) {
    const length = commonPrefixLength(node.tokens, nextTokens);
    const isFullMatch = length === node.tokens.length;
    const isShared = canShare && isFullMatch && node.isShareable;
    if (length === 0 || (node.isPending && !isShared)) continue;
    const rest = isFullMatch ? findLongestMatch(node, tokens, offset + length, isShared) : undefined;
    const totalLength = length + (rest?.length ?? 0);
    const sharedCount = Number(isShared) + (rest?.sharedCount ?? 0);
    if (totalLength > best.length || (totalLength === best.length && sharedCount > best.sharedCount)) {
      best = { path: [node, ...(rest?.path ?? [])], length: totalLength, sharedCount };
    }
  }
  return best;
}
