#!/bin/sh
# Puts things where E2B's desktop SDK looks for them. That SDK starts the display itself.
set -eu

ln -s /usr/share/novnc /opt/noVNC
ln -sf vnc.html /usr/share/novnc/index.html
ln -s /usr/bin/chromium /usr/local/bin/google-chrome
sed '/^\[Desktop Entry\]/a NoDisplay=true' /usr/share/applications/chromium.desktop >/usr/share/applications/google-chrome.desktop
# Or the panel would ask which layout to begin with.
install -D -m 644 /etc/xdg/xfce4/panel/default.xml /etc/xdg/xfce4/xfconf/xfce-perchannel-xml/xfce4-panel.xml

cat >/etc/chromium.d/forkling <<'END'
export CHROMIUM_FLAGS="$CHROMIUM_FLAGS --no-first-run --no-default-browser-check --password-store=basic --disable-gpu"
export CHROMIUM_FLAGS="$CHROMIUM_FLAGS --disable-background-networking --disable-component-update"
END

cat >/usr/local/bin/start-desktop <<'END'
#!/bin/sh
# Starts the display :0 with a desktop, and serves a live view of it on port 6080.
set -eu
export DISPLAY=:0
Xvfb :0 -screen 0 "${1:-1280x800}x24" -nolisten tcp &
until xdpyinfo >/dev/null 2>&1; do
    kill -0 $!
    sleep 0.2
done
startxfce4 &
x11vnc -bg -quiet -forever -shared -localhost -nopw
exec websockify --web /opt/noVNC 6080 localhost:5900
END
chmod 755 /usr/local/bin/start-desktop
