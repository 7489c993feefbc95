apiVersion: v2
name: berth
description: Runs pods in berth's microVMs
version: 0.1.0
appVersion: 0.1.0
