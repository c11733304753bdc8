for n in 1 2 3; do echo step $n; sleep 1; done; echo done >result.txt
