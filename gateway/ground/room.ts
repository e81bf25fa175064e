/** Bytes that are handed out first come, first served. A claim on more than all of them is granted when it is alone. */
export class Room {
  private used = 0;
  private waitingBytes = 0;
  private readonly waiting = new Set<{ bytes: number; grant(): void }>();

  constructor(private readonly size: number) {}

  takeNow(bytes: number): boolean {
    if (this.waiting.size > 0 || !this.fits(bytes)) return false;
    this.used += bytes;
    return true;
  }

  /** False once `signal` aborts, or at once if those who wait hold too much already. `holding` is what this one does. */
  async takeLater(bytes: number, holding = 0, signal?: AbortSignal): Promise<boolean> {
    if (signal?.aborted || this.waitingBytes > this.size / 2) return false;
    this.waitingBytes += holding;
    const granted = await new Promise<boolean>((resolve) => {
      const waiter = { bytes, grant: () => resolve(true) };
      this.waiting.add(waiter);
      signal?.addEventListener('abort', () => {
        this.waiting.delete(waiter);
        resolve(false);
        this.giveBack(0);
      });
    });
    this.waitingBytes -= holding;
    return granted;
  }

  giveBack(bytes: number): void {
    this.used -= bytes;
    for (const waiter of this.waiting) {
      if (!this.fits(waiter.bytes)) return;
      this.waiting.delete(waiter);
      this.used += waiter.bytes;
      waiter.grant();
    }
  }

  private fits(bytes: number): boolean {
    return this.used === 0 || this.used + bytes <= this.size;
  }
}
