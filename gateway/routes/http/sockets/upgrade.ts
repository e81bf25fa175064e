import { IncomingMessage } from 'node:http';

const socketPath = /\/responses\/*(?:\?|$)/;

/**
 * Once a server takes any upgrade, Node hands it every request with an `Upgrade` header, and does not read its body. Java's
 * client and `curl --http2` offer h2c in this way, so all but a WebSocket's handshake must stay plain requests.
 */
export class SelectiveUpgrade extends IncomingMessage {
  /** Node sets `upgrade` before this class could initialize a field. */
  declare private offered: boolean | null;

  get upgrade(): boolean {
    if (!this.offered) return false;
    if (this.method !== 'GET') return this.method === 'CONNECT';
    return this.headers.upgrade?.toLowerCase() === 'websocket' && socketPath.test(this.url ?? '');
  }

  set upgrade(offered: boolean | null) {
    this.offered = offered;
  }
}
