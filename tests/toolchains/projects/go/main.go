package main

import (
	"fmt"
	"net"
)

func port() (int, error) { return net.LookupPort("tcp", "postgresql") }

func main() { fmt.Println(port()) }
