/** A binary heap from which any item can be removed, since a long queue is normal and so is cancelling. */
export class Queue<Item> {
  private readonly items: Item[] = [];
  private readonly places = new Map<Item, number>();

  constructor(private readonly goesBefore: (a: Item, b: Item) => boolean) {}

  get size(): number {
    return this.items.length;
  }

  has(item: Item): boolean {
    return this.places.has(item);
  }

  first(): Item | undefined {
    return this.items[0];
  }

  add(item: Item): void {
    this.settle(item, this.items.push(item) - 1);
  }

  delete(item: Item): void {
    const place = this.places.get(item);
    if (place === undefined) return;
    this.places.delete(item);
    const last = this.items.pop() as Item;
    if (last !== item) this.settle(last, place);
  }

  /** Moves `item` from the gap at `place` up or down to where it belongs. */
  private settle(item: Item, place: number): void {
    const at = (index: number) => this.items[index] as Item;
    let gap = place;
    const fillFrom = (index: number) => {
      this.put(at(index), gap);
      gap = index;
    };
    while (gap > 0 && this.goesBefore(item, at((gap - 1) >> 1))) fillFrom((gap - 1) >> 1);
    for (let left = 2 * gap + 1; left < this.size; left = 2 * gap + 1) {
      const child = left + 1 < this.size && this.goesBefore(at(left + 1), at(left)) ? left + 1 : left;
      if (!this.goesBefore(at(child), item)) break;
      fillFrom(child);
    }
    this.put(item, gap);
  }

  private put(item: Item, place: number): void {
    this.items[place] = item;
    this.places.set(item, place);
  }
}
