import { limits } from '../../ground/limits.js';
import { Room } from '../../ground/room.js';

/** Bodies are sorted by size, and each class has room of its own, so that none waits for a larger one. */
const classes = [
  { largest: 2 ** 15, share: 1 },
  { largest: 2 ** 21, share: 1 },
  { largest: limits.bodyBytes, share: 1 / 2 },
];
/** What Node has read from a socket whose body waits. */
const socketBytes = 2 ** 16;

/** The most bytes that a body of this size can grow to within its class. */
export const classLimit = (bytes: number) => classes.find(({ largest }) => bytes <= largest)?.largest ?? bytes;

/** Bounds the bytes of the bodies whose requests have not ended. */
export class BodyBudget {
  private readonly rooms: Room[];

  constructor(bytes: number) {
    this.rooms = classes.map(({ share }) => new Room(bytes * share));
  }

  claim(): BodyClaim {
    return new BodyClaim((bytes) => this.rooms[classes.findIndex(({ largest }) => bytes <= largest)] as Room);
  }
}

/** One body's part of the budget. It waits only for a larger class than it holds, so no two can block each other. */
export class BodyClaim {
  bytes = 0;
  private room: Room | undefined;

  constructor(private readonly roomFor: (bytes: number) => Room) {}

  /** Grows to `bytes`, which must lie in a larger class. `patience` is asked for only if that means waiting. */
  grow(bytes: number, patience: () => AbortSignal): true | Promise<boolean> {
    const room = this.roomFor(bytes);
    const move = (): true => {
      this.shrink(0);
      this.room = room;
      this.bytes = bytes;
      return true;
    };
    if (room.takeNow(bytes)) return move();
    return room.takeLater(bytes, this.bytes + socketBytes, patience()).then((granted) => granted && move());
  }

  shrink(bytes: number): void {
    const freed = Math.max(0, this.bytes - bytes);
    this.bytes -= freed;
    this.room?.giveBack(freed);
  }
}
