/** A plug-in that changes no token. It keeps a sequence running for a while without keeping a core busy. */
import { setTimeout as sleep } from 'node:timers/promises';

export default () => () => () => sleep(12);
